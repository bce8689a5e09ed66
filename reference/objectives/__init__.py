"""The loss terms. Each is a plain function of one sample. The terms are summed, and autograd gives the gradient.

They are written with the decorator and the sample types of `trainconform.objective`, just as a user's terms are.
"""

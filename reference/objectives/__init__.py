"""The loss terms. Each is a plain function of one sample, they add up, and autograd gives the gradient.

They are written with the decorator and the samples of `trainconform.objective`, just as a user's own terms are.
"""

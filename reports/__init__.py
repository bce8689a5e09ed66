"""The model of a report, and its renderers for the terminal, HTML, JUnit and GitHub.

Everything is rendered from `report.json` alone and nothing here runs a trainer, so the reports of several CI jobs can
be merged and rendered again elsewhere. `model.py` is the place to start. Beyond the glossary in docs/laws.md, these
files share a few terms:

- A check is the result of one law on one device, and has an outcome such as `passed`. A law "held" if it was judged and
  not broken. The verdict is the result of the whole run, and a green verdict is one that exits with 0.
- A witness is a case, together with what was expected on it and what the trainer did.
- A fault is a broken law with its followers, which are the laws that broke only because of it. An obstacle is a reason
  why some checks could not be judged. A gap is anything that the verdict does not cover.
- A known failure does not block a merge. The settings may list it. Under --against it may also be inherited from the
  other commit, or accepted by a trailer in a commit's message.
"""

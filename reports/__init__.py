"""The model of a report, and its renderers for the terminal, HTML, JUnit and GitHub. They never run a trainer."""

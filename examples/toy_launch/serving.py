"""The team's sampling server, which a laptop cannot reach."""


class Client:
    def __init__(self):
        raise ConnectionError("the sampling server runs on the cluster")

"""What NML needs to know of a Markov chain."""


class Chain:
    pass

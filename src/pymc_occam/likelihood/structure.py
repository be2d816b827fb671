"""What is certain about a model's sample space and families."""


class Structure:
    pass

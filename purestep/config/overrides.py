"""Nothing reads this any more."""


class Overrides:  # TEMP
    def __init__(self, built: object = None) -> None:
        pass

import time


class SkippingClock:
    def __init__(self):
        self.skipped = 0

    def __call__(self):
        return time.time() + self.skipped

    def skip(self, seconds):
        self.skipped += seconds

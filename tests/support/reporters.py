"""A reporter that remembers."""

from schemas.reporter import Relay


class Heard(Relay):
    def __init__(self):
        self.calls = []
        super().__init__(lambda *call: self.calls.append(call))

    def of(self, method):
        """List what a method was called with: the one argument, or a tuple of several."""
        calls = [call[1:] for call in self.calls if call[0] == method]
        return [arguments[0] if len(arguments) == 1 else arguments for arguments in calls]

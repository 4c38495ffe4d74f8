"""The errors that mylib raises. Each message names what was found and the fix."""


class MylibError(Exception):
    """Base of every error that mylib raises on purpose."""

    def __str__(self) -> str:
        """Messages quote what the user gave, and end up in logs and saved notebooks."""
        from mylib.redaction import redact_text  # It would double the time of `import mylib`.

        return redact_text(super().__str__())


class ProfileError(MylibError):
    """A profile is invalid, doesn't fit this machine, or couldn't be installed."""


class RestartRequired(MylibError):
    """Bootstrap replaced a package that this process has already imported."""


class BuildError(MylibError):
    """A kernel couldn't be built or loaded."""


class ConfigError(MylibError):
    """A config is invalid, or asks for something that mylib doesn't do."""


class DataError(MylibError):
    """The data to fine-tune on can't be read, or can't be turned into examples."""


class CheckpointError(MylibError):
    """A checkpoint couldn't be saved, found or loaded."""


class RunFailed(MylibError):
    """A launched run failed. Holds the first cause, not the failures that followed from it."""

    def __init__(
        self,
        message: str,
        rank: int | None = None,
        traceback: str = "",
        error: MylibError | None = None,
    ) -> None:
        super().__init__(message)
        self.rank = rank
        self.traceback = traceback
        self.error = error  # What the rank raised, if that was one of mylib's own errors.


class PeerError(MylibError):
    """This rank can't go on because another one left or failed: an effect, not a first cause."""


class OrderError(MylibError):
    """The ranks made different collective calls, which would hang or mix up their data."""


class Unsupported(MylibError, NotImplementedError):
    """A script asked for a feature of DeepSpeed that mylib lacks."""

    @classmethod
    def feature(cls, asked: str, lack: str) -> "Unsupported":
        return cls(f"{asked} can't be used: mylib has no {lack} See docs/migration.md.")

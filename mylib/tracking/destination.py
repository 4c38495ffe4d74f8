"""Where a job's numbers go: decided from the caller's MLflow state and the config's block."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mylib.redaction import remember
from mylib.tracking import databricks

_BLOCK_KEYS = ("tracking_uri", "experiment", "run_name", "tags", "log_model", "register_as")
# mylib does its own retrying, and must know when a request has really been taken.
_CLIENT_DEFAULTS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "60"}
_CLIENT_SETTINGS = {"MLFLOW_ENABLE_ASYNC_LOGGING": "false", "OMP_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Destination:
    """`borrowed_run` is one that the user opened, and so is theirs to end."""

    uri: str
    experiment_name: str | None = None
    experiment_id: str | None = None
    borrowed_run: str | None = None
    run_name: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    register_as: str | None = None


@dataclass(frozen=True)
class MlflowContext:
    """What the calling process has set up in MLflow.

    With `ends_with_job`, the machine goes when the job does, so nothing can be sent afterwards.
    """

    folder: Path
    uri: str | None = field(default=None, repr=False)
    experiment_name: str | None = None
    experiment_id: str | None = None
    active_run: str | None = None
    credentials: dict[str, str] = field(default_factory=dict, repr=False)
    ends_with_job: bool = False

    @classmethod
    def here(cls) -> "MlflowContext":
        """Call it on the user's thread: MLflow keeps an active run for each thread."""
        uri = os.environ.get("MLFLOW_TRACKING_URI") or None
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or None
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or None
        run = os.environ.get("MLFLOW_RUN_ID") or None
        on_databricks = databricks.is_here()
        # Importing MLflow takes seconds, and if nobody has, the variables are all there is.
        if "mlflow" not in sys.modules and not on_databricks:
            return cls(Path.cwd(), uri, name, experiment, run)

        import mlflow
        from mlflow.tracking import fluent

        if active := mlflow.active_run():
            run = active.info.run_id
        if chosen := getattr(fluent, "_active_experiment_id", None):
            name, experiment = None, chosen
        if run or chosen or mlflow.is_tracking_uri_set():
            uri = mlflow.get_tracking_uri()
        elif on_databricks:
            uri = "databricks"
        remember(uri)
        credentials: dict[str, str] = {}
        if uri and on_databricks and is_databricks(uri):
            credentials = databricks.credentials(uri)
            if not (name or experiment):
                experiment = databricks.notebook_experiment()
        return cls(Path.cwd(), uri, name, experiment, run, credentials, databricks.in_job())

    def variables(self) -> dict[str, str]:
        """What a child process needs for its own MLflow calls to reach the same place."""
        # MLflow refuses an experiment's id beside the name of another.
        is_named = self.experiment_name or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        known = {
            "MLFLOW_TRACKING_URI": self.uri,
            "MLFLOW_RUN_ID": self.active_run,
            "MLFLOW_EXPERIMENT_NAME": self.experiment_name,
            "MLFLOW_EXPERIMENT_ID": None if is_named else self.experiment_id,
        }
        return {name: value for name, value in known.items() if value} | self.credentials

    def client_variables(self, uri: str) -> dict[str, str]:
        """The whole environment of a process of mylib's that talks to the store at `uri`."""
        variables = {**_CLIENT_DEFAULTS, **os.environ, "MLFLOW_TRACKING_URI": uri}
        if is_databricks(uri) and self.credentials:
            variables |= self.credentials
            if "DATABRICKS_TOKEN" in self.credentials:
                # Databricks' SDK would retry a request for minutes, with the token it began with.
                variables["MLFLOW_ENABLE_DB_SDK"] = "false"
        return variables | _CLIENT_SETTINGS


def is_switched_off(block: Mapping[str, Any]) -> bool:
    return block.get("enabled") is False or os.environ.get("MYLIB_TRACKING") == "off"


def is_asked_for(block: Mapping[str, Any], context: MlflowContext) -> bool:
    """Whether an engine that no launcher watches should be tracked."""
    in_config = any(block.get(key) for key in ("enabled", *_BLOCK_KEYS))
    return in_config or bool(context.active_run or context.uri)


def choose(block: Mapping[str, Any], context: MlflowContext) -> Destination:
    """The config overrides the context. The context's ids are dropped if the store differs."""
    folder = context.folder
    ambient = _absolute(context.uri or "sqlite:///mlflow.db", folder)
    uri = _absolute(block.get("tracking_uri") or ambient, folder)
    same_store = uri == ambient
    name = block.get("experiment") or context.experiment_name
    return Destination(
        uri=uri,
        experiment_name=name,
        experiment_id=context.experiment_id if same_store and not name else None,
        borrowed_run=context.active_run if same_store else None,
        run_name=block.get("run_name"),
        tags={str(key): str(value) for key, value in (block.get("tags") or {}).items()},
        register_as=block.get("register_as"),
    )


def _absolute(uri: str, folder: Path) -> str:
    """So that the run can be sent later from any folder."""
    if uri.startswith("sqlite:///"):
        return f"sqlite:///{folder / uri.removeprefix('sqlite:///')}"
    return uri if ":" in uri or uri == "databricks" else (folder / uri).as_uri()


def is_local(uri: str) -> bool:
    return uri.startswith(("sqlite:", "file:"))


def is_databricks(uri: str) -> bool:
    return uri == "databricks" or uri.startswith("databricks:")

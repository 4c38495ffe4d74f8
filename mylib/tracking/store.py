"""Every call to MLflow's client. Each may be repeated after a failure without harm."""

import getpass
import hashlib
import os
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException
from mlflow.utils.databricks_utils import get_databricks_host_creds
from mlflow.utils.rest_utils import http_request_safe

from mylib import __version__
from mylib.environment import pip_command
from mylib.errors import MylibError
from mylib.redaction import redact_text
from mylib.tracking import limits
from mylib.tracking.destination import Destination, is_databricks
from mylib.tracking.journal import PENDING, Record
from mylib.tracking.tracker import Delivery

_JOB_TAG = "mylib.job"
_FAILURE_TAG = "mylib.failure"
_DEFAULT_EXPERIMENT = "0"
_ALLOW_FOLDER = "MLFLOW_ALLOW_FILE_STORE"
_LOCAL_UI = "http://127.0.0.1:5000"
_NOT_THERE = ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND", "INVALID_PARAMETER_VALUE")
# The answers that asking again can't change. RESOURCE_EXHAUSTED also means "too many requests".
_REFUSALS = ("INVALID_PARAMETER_VALUE", "BAD_REQUEST", "RESOURCE_LIMIT_EXCEEDED", "QUOTA_EXCEEDED")


class ExperimentRefused(MylibError):
    """The store won't have a run in this experiment, however often it is asked."""


class Store:
    """Owns an MLflow client for one destination. Making one may create the database.

    What the server refuses for good is left out, and `refusal` holds its last reason.
    """

    def __init__(self, destination: Destination, locks: Path) -> None:
        self._destination = destination
        self.refusal: str | None = None
        if destination.uri.startswith("file:"):
            os.environ.setdefault(_ALLOW_FOLDER, "true")  # Newer MLflow refuses a folder without.
        with self._schema_lock(locks):
            self._client = MlflowClient(destination.uri)

    def _schema_lock(self, folder: Path) -> AbstractContextManager[Any]:
        """Two processes that create one SQLite database at once leave it half migrated."""
        if not self._destination.uri.startswith("sqlite:"):
            return nullcontext()
        if not (find_spec("sqlalchemy") and find_spec("alembic")):
            raise MylibError(
                f"the SQLite store needs the full MLflow: run `{pip_command('mlflow')}`, or set "
                "MLFLOW_TRACKING_URI to a server"
            )
        # A short digest keeps the lock files few, and a collision costs only a wait.
        digest = hashlib.sha256(self._destination.uri.encode()).hexdigest()[:2]
        return FileLock(folder / f"sqlite-{digest}.lock")

    def open_run(self, reference: str, job: str, start_time: int | None) -> Run:
        """The run that `reference` names. It is made if need be, and never twice."""
        if self._destination.borrowed_run:
            return self.get_run(self._destination.borrowed_run)
        if reference.startswith(PENDING):
            job = reference.removeprefix(PENDING)
        elif run := self._surviving_run(reference):
            return self._reopen(run)
        try:
            experiment = self._experiment()
            # The server may have made it for an earlier request whose answer never came.
            if found := self._search(experiment, f"tags.`{_JOB_TAG}` = '{job}'", 1):
                return self._reopen(found[0])
            tags = {_JOB_TAG: job}
            with suppress(KeyError, OSError):  # A container's user may have no name.
                tags["mlflow.user"] = getpass.getuser()
            name = self._destination.run_name
            return self._client.create_run(experiment, start_time, tags, name)
        except MlflowException as error:
            if error.error_code in (*_REFUSALS, *_NOT_THERE):
                raise ExperimentRefused(error.message) from error
            raise

    def newest_runs(self, count: int) -> list[Run]:
        """mylib's runs in the destination's experiment, which isn't made if it is missing."""
        experiment = self._destination.experiment_id or _DEFAULT_EXPERIMENT
        if name := self._experiment_name():
            if (found := self._client.get_experiment_by_name(name)) is None:
                return []
            experiment = found.experiment_id
        return self._search(experiment, "tags.`mylib.version` LIKE '%'", count)

    def _search(self, experiment: str, condition: str, count: int) -> list[Run]:
        try:
            return list(self._client.search_runs([experiment], condition, max_results=count))
        except MlflowException as error:
            # A Databricks notebook's experiment comes into being with its first run.
            if error.error_code in (*_NOT_THERE, "BAD_REQUEST"):
                return []
            raise

    def metric_history(self, run_id: str, name: str) -> list[Metric]:
        return list(self._client.get_metric_history(run_id, name))

    def logged_steps(self, run_id: str) -> dict[str, set[int]]:
        """The steps at which each of the run's metrics has a point."""
        names = self.get_run(run_id).data.metrics
        return {name: {each.step for each in self.metric_history(run_id, name)} for name in names}

    def download(self, run_id: str, artifact: str, folder: str) -> Path:
        return Path(self._client.download_artifacts(run_id, artifact, folder))

    def get_run(self, run_id: str) -> Run:
        return self._client.get_run(run_id)

    def _surviving_run(self, run_id: str) -> Run | None:
        """None if a checkpoint names a run that was deleted, or that is in another store."""
        try:
            run = self.get_run(run_id)
        except MlflowException as error:
            if error.error_code in _NOT_THERE:
                return None
            raise
        return run if run.info.lifecycle_stage == "active" else None

    def _reopen(self, run: Run) -> Run:
        self._client.update_run(run.info.run_id, status="RUNNING")
        return run

    def _experiment(self) -> str:
        name = self._experiment_name()
        if name is None:
            return self._destination.experiment_id or _DEFAULT_EXPERIMENT
        if (found := self._client.get_experiment_by_name(name)) is None:
            if is_databricks(self._destination.uri):
                # Databricks makes no folder for an experiment. The next call reports a failure.
                with suppress(MlflowException):
                    parent = str(PurePosixPath(name).parent)
                    self._ask_databricks("POST", "workspace/mkdirs", json={"path": parent})
            try:
                return str(self._client.create_experiment(name))
            except MlflowException:  # Another job may have just made it.
                if (found := self._client.get_experiment_by_name(name)) is None:
                    raise
        return str(found.experiment_id)

    def _experiment_name(self) -> str | None:
        """On Databricks it is a path in the workspace, by default in the user's own folder."""
        name = self._destination.experiment_name
        if name is None or not is_databricks(self._destination.uri):
            return name
        if name.startswith("/Workspace/"):  # An experiment is made by this path, but not found.
            return name.removeprefix("/Workspace")
        if name.startswith("/"):
            return name
        return f"/Users/{self._ask_databricks('GET', 'preview/scim/v2/Me')['userName']}/{name}"

    def _ask_databricks(self, method: str, endpoint: str, **request: Any) -> Any:
        login = get_databricks_host_creds(self._destination.uri)
        return http_request_safe(login, f"/api/2.0/{endpoint}", method, **request).json()

    def log_start(self, run_id: str, started: Mapping[str, Any]) -> None:
        """MLflow lets no parameter change, so a resumed run's new values become tags."""
        earlier = self.get_run(run_id).data
        if _FAILURE_TAG in earlier.tags:
            self._client.delete_tag(run_id, _FAILURE_TAG)
        logged = earlier.params
        config = {key: value for key, value in started["config"].items() if key != "mlflow"}
        wanted = limits.parameters(config)
        new = [Param(key, value) for key, value in wanted.items() if key not in logged]
        tags = {
            **{f"mylib.{key}": str(value) for key, value in started["facts"].items()},
            **{f"mylib.changed.{k}": v for k, v in wanted.items() if logged.get(k, v) != v},
            **self._destination.tags,
            "mylib.version": __version__,
            "mylib.status": "RUNNING",
        }
        for some in limits.batches(new, limits.PARAMETERS_A_BATCH):
            self._log_batch(run_id, "params", some)
        self._log_tags(run_id, tags)

    def log_metrics(self, run_id: str, records: Sequence[Record]) -> None:
        metrics = [
            Metric(limits.fit_key(name), value, record["time"], record["step"])
            for record in records
            for name, value in record["metrics"].items()
        ]
        for some in limits.batches(metrics, limits.METRICS_A_BATCH):
            self._log_batch(run_id, "metrics", some)

    def log_artifacts(self, run_id: str, folder: Path) -> None:
        self._client.log_artifacts(run_id, str(folder))

    def register_model(self, run_id: str, artifact: str, name: str) -> None:
        """As the next version of that name."""
        try:
            self._client.create_registered_model(name)
        except MlflowException as error:
            if not error.error_code.endswith("ALREADY_EXISTS"):
                raise
        source = f"{self.get_run(run_id).info.artifact_uri}/{artifact}"
        self._client.create_model_version(name, source, run_id)

    def log_end(self, run_id: str, end: Mapping[str, Any]) -> None:
        tags = {"mylib.status": end["status"]}
        if end.get("reason"):
            tags[_FAILURE_TAG] = end["reason"]
        self._log_tags(run_id, tags)
        if not self._destination.borrowed_run:
            self._client.set_terminated(run_id, end["status"], end.get("time"))

    def _log_tags(self, run_id: str, tags: Mapping[str, str]) -> None:
        fitted = [
            RunTag(limits.fit_key(key), limits.fit_value(value, limits.TAG_LENGTH))
            for key, value in tags.items()
        ]
        for some in limits.batches(fitted, limits.PARAMETERS_A_BATCH):
            self._log_batch(run_id, "tags", some)

    def _log_batch(self, run_id: str, kind: str, items: Any) -> None:
        """A server refuses a batch as a whole, so each key of a refused one is tried by itself."""
        try:
            self._client.log_batch(run_id, **{kind: items})
        except MlflowException as error:
            if error.error_code not in _REFUSALS:
                raise
            keys = dict.fromkeys(item.key for item in items)
            if len(keys) == 1:
                self.refusal = error.message
                return
            for key in keys:
                self._log_batch(run_id, kind, [item for item in items if item.key == key])


def directions(uri: str, run: Run) -> Delivery:
    """How to open a run: a link where there is a server, and otherwise the command for one."""
    run_id = run.info.run_id
    page = f"experiments/{run.info.experiment_id}/runs/{run_id}"
    if uri.startswith(("http://", "https://")):
        scheme, _, rest = uri.partition("://")
        server = rest.rpartition("@")[2].partition("?")[0].rstrip("/")
        return Delivery(run_id, f"{scheme}://{server}/#/{page}")
    if is_databricks(uri):
        # A notebook's API host may serve a whole region, and isn't the one that its user opens.
        host = os.environ.get("_DATABRICKS_WORKSPACE_HOST") or os.environ.get("DATABRICKS_HOST")
        workspace = os.environ.get("_DATABRICKS_WORKSPACE_ID", "0")
        query = "" if workspace == "0" else f"?o={workspace}"
        return Delivery(run_id, host and f"{host.rstrip('/')}/ml/{page}{query}")
    words = [_mlflow_program(), "ui", "--backend-store-uri", redact_text(uri)]
    setting = f"{_ALLOW_FOLDER}=true " if uri.startswith("file:") else ""
    return Delivery(run_id, f"{_LOCAL_UI}/#/{page}", setting + shlex.join(words))


def _mlflow_program() -> str:
    """By its path if this environment isn't activated, as after `make demo`."""
    ours = Path(sys.executable).with_name("mlflow")
    return str(ours) if ours.exists() and shutil.which("mlflow") != str(ours) else "mlflow"

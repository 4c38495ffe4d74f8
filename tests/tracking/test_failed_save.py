import pytest

from tests.runner.jobs import eventually
from tests.storage.test_unawaited import run_script


@pytest.mark.thorough
def test_a_script_whose_last_background_save_failed_ends_its_run_as_failed(tmp_path, block, runs):
    variables = {
        "MLFLOW_TRACKING_URI": block["tracking_uri"],
        "MLFLOW_EXPERIMENT_NAME": block["experiment"],
    }
    assert run_script(tmp_path, "fails", **variables).returncode == 1
    ended = eventually(lambda: [run for run in runs() if run.info.status != "RUNNING"])
    assert [run.info.status for run in ended] == ["FAILED"]

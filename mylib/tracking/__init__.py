"""MLflow tracking: one run for each job, written by one process, through a journal on disk."""

from mylib.tracking.job import attach, flush, is_on, log_model, run_id, unsent_metrics

__all__ = ["attach", "flush", "is_on", "log_model", "run_id", "unsent_metrics"]

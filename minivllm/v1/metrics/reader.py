"""vLLM's import path for the metric types that `get_metrics` returns. The names are public."""

from minivllm.engine.observability.metric_reader import Counter, Gauge, Histogram, Metric, Vector

__all__ = ["Counter", "Gauge", "Histogram", "Metric", "Vector"]

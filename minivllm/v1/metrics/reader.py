"""vLLM's import path for what `get_metrics` returns."""

from minivllm.engine.observability.metric_reader import Counter, Gauge, Histogram, Metric, Vector

__all__ = ["Counter", "Gauge", "Histogram", "Metric", "Vector"]

"""Ground truth, protocols, metrics, reports and tuning."""

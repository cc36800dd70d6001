"""`harness bench`: verify each op at a model-like size, then time it beside eager torch."""

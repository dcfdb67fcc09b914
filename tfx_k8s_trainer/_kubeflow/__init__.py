"""Runs TFX pipelines on open-source Kubeflow Pipelines 2. docs/kubeflow.md lists the gaps that this bridges."""

"""Runs TFX pipelines on open-source Kubeflow Pipelines 2. docs/kubeflow.md lists the gaps that this bridges.

`tfx_compiler` and `open_source` run where the pipeline is compiled. The other modules run in a step's pod.
"""

"""The typed TFX components: Trainer, Tuner, Evaluator and BulkInferrer.

A component's constructor runs where the pipeline is defined. Its executor runs in the driver's process.
"""

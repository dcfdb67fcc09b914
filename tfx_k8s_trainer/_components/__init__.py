"""The typed TFX components: Trainer, Tuner, Evaluator and BulkInferrer."""

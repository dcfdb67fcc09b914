"""Runs each training module in TFX's wheel, unedited, under TFX's own Trainer and on two local workers."""

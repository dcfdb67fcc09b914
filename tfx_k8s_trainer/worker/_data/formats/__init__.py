"""Reads and writes TFRecords of tf.Example, and reads Parquet, as blocks of rows. Runs in a rank."""

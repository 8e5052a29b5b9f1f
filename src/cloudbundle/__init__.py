"""TensorFlow checkpoints on local disk, S3 and GCS, without TensorFlow."""

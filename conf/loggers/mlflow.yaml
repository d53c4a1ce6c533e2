mlflow:
  _target_: harness.reporting.loggers.mlflow.MLflow
  tracking_uri: null # null means $MLFLOW_TRACKING_URI, or else mlflow.db in the working folder
  experiment: null # null means $MLFLOW_EXPERIMENT_NAME, or else fsdp-harness
  name: null # null means the name of the run's folder

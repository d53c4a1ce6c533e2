mlflow:
  _target_: harness.reporting.loggers.mlflow.MLflow
  tracking_uri: null # null: $MLFLOW_TRACKING_URI, or mlflow.db in the working folder
  experiment: null # null: $MLFLOW_EXPERIMENT_NAME, or fsdp-harness
  name: null # null: the name of the run's folder

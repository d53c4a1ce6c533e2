"""What users read: the console, TensorBoard, and the JSON and CSV files."""

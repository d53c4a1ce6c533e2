_target_: harness.tasks.detection.Detection
depends_on_split: false # true allows micro-batches, each of which then divides by its own number of boxes

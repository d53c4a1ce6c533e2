train:
  _target_: spirals.Spirals
  length: 640
  seed: 0
val:
  _target_: spirals.Spirals
  length: 200
  seed: 1

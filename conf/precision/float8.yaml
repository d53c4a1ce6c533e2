name: float8

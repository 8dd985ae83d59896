def gpu_seconds() -> float:
    return 0.0

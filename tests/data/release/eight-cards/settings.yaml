sample_interval: 0.5

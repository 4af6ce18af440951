"""Each kind of alert, as a condition over samples. A detector reads and writes nothing outside itself."""

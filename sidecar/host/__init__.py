"""Raw GPU and process readings."""

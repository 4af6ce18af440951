"""The engines behind one interface, `base.Engine`, with a folder for each. Others reach them through `registry`."""

"""The state that the loss modules hold: settings, a learned temperature, a memory bank and a process group."""

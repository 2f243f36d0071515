"""The simulated user: a pure state machine decides what is due, and a voice decides the words."""

"""The ways in which a program finds and drives its GPU, answered for the chosen device."""

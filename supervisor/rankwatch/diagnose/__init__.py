"""Events and log text, turned into verdicts. Pure functions: time is passed in."""

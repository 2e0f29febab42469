"""Reports for terminals, programs and browsers."""

"""From files and hub data sets to documents."""

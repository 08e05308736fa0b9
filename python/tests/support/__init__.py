"""What the tests share: sample files, comparisons, servers, and pretend devices."""

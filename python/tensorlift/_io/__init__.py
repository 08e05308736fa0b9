"""Where bytes come from and go to: paths, file objects and URLs. Nothing here needs torch."""

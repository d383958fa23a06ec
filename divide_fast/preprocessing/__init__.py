"""Per-view scaling, projection and weighting."""

"""The graphs that go from stage to stage, and the questions that every stage may ask of them."""

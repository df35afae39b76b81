"""Work other than training that processes share through a store: preparing data, sampling and scoring."""

"""`streamer demo`: a broker, a worker, sample traffic and late expert labels in one terminal."""

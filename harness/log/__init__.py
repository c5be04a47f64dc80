"""What is stored: the kinds of event, the codec of values, and the envelope around both."""

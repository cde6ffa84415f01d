"""The update: rows become token trees, and trees become optimiser steps."""

"""WebShop (Yao et al., 2022) in memory: the files and score of princeton-nlp/WebShop, with our own pages."""

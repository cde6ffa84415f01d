# python -m mage_fast.train --env mix:examples/mixture.yaml
- env: examples/doors.py:Doors
  weight: 2
- env: bandit
  options: {scale: 20}  # it then pays 0 to 100
- env: drift
  held_out: true

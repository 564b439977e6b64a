# A WeatherGenerator stream that reads RADKLIM through vstore; docs/weathergen.md has the set-up.
RADKLIM:
  type: vstore
  filenames: [radklim-rw.icechunk]

  source: [RR]
  target: [RR]
  # Static variables that go with every point.
  geoinfo_channels: []

  # The training period, so that validation data does not leak into the normalisation.
  # Needs `vstore stats`. A JSON file can be given as stats_path instead.
  stats_period: ["2001-01-01", "2020-01-01"]

  # A window of six hours has 3.7 million rows, far more than the tokenizer takes in good time.
  # Every fourth cell along y and x leaves a sixteenth. A region or a frequency leaves fewer too:
  #   region: {lat: [50, 52], lon: [8, 11]}
  #   frequency: "3h"
  thin: 4
  drop_missing: any

  # Optional: ref (a tag or snapshot), group, variables, netcdf_base_path, cache_bytes.

  # From here on the keys are the model's own: start from these and tune them.
  loss_weight: 1.0
  masking_rate: 0.6
  masking_rate_none: 0.05
  token_size: 512
  tokenize_spacetime: true
  max_num_targets: 20000
  embed: {net: transformer, num_tokens: 1, num_heads: 4, dim_embed: 128, num_blocks: 2}
  embed_target_coords: {net: linear, dim_embed: 128}
  target_readout: {type: obs_value, num_layers: 2, num_heads: 4}
  pred_head: {ens_size: 1, num_layers: 1}

model_list:
  - model_name: chat
    litellm_params: {model: anthropic/claude-sonnet-4-5, api_base: os.environ/MODELPORT_TEST_AIMOCK, api_key: unused}
litellm_settings: {telemetry: false, num_retries: 0}
router_settings: {num_retries: 0, disable_cooldowns: true}
general_settings: {master_key: sk-integration-key}

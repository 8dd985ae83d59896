# PIPELINE DEFINITION
# Name: list-shards
# Description: Give the values of shard_index, for a dsl.ParallelFor over prepare_dataset.
# Inputs:
#    run_settings: str [Default: '']
#    shard_count: int [Default: 1.0]
# Outputs:
#    Output: list
components:
  comp-list-shards:
    executorLabel: exec-list-shards
    inputDefinitions:
      parameters:
        run_settings:
          defaultValue: ''
          description: The output of check_settings. It sets each input that is left
            at its default.
          isOptional: true
          parameterType: STRING
        shard_count:
          defaultValue: 1.0
          description: Steps that tokenise the data side by side. Each uses all of
            its cores.
          isOptional: true
          parameterType: NUMBER_INTEGER
    outputDefinitions:
      parameters:
        Output:
          description: From 0 to below shard_count.
          parameterType: LIST
deploymentSpec:
  executors:
    exec-list-shards:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - list_shards
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - 'from kfp_finetune.components.signatures import list_shards

          '
        image: kfp-finetune:0.1.0
pipelineInfo:
  name: list-shards
root:
  dag:
    outputs:
      parameters:
        Output:
          valueFromParameter:
            outputParameterKey: Output
            producerSubtask: list-shards
    tasks:
      list-shards:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-list-shards
        inputs:
          parameters:
            run_settings:
              componentInputParameter: run_settings
            shard_count:
              componentInputParameter: shard_count
        taskInfo:
          name: list-shards
  inputDefinitions:
    parameters:
      run_settings:
        defaultValue: ''
        description: The output of check_settings. It sets each input that is left
          at its default.
        isOptional: true
        parameterType: STRING
      shard_count:
        defaultValue: 1.0
        description: Steps that tokenise the data side by side. Each uses all of its
          cores.
        isOptional: true
        parameterType: NUMBER_INTEGER
  outputDefinitions:
    parameters:
      Output:
        description: From 0 to below shard_count.
        parameterType: LIST
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2

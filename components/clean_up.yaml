# PIPELINE DEFINITION
# Name: clean-up
# Description: Delete any job that this run has left. Make it the task of a dsl.ExitHandler.
#              Given the store, it also completes the record of each finetune_steps of this run.
# Inputs:
#    notify: str [Default: '']
#    run_id: str [Default: '']
# Outputs:
#    deleted: str
components:
  comp-clean-up:
    executorLabel: exec-clean-up
    inputDefinitions:
      parameters:
        notify:
          defaultValue: ''
          description: Post those outcomes to the webhook in this Secret, which use_notify
            mounts.
          isOptional: true
          parameterType: STRING
        run_id:
          defaultValue: ''
          description: 'What labels this run''s jobs. Empty: the id of the KFP run.'
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      parameters:
        deleted:
          description: The names of the jobs, with spaces between.
          parameterType: STRING
deploymentSpec:
  executors:
    exec-clean-up:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - clean_up
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - 'from kfp_finetune.components.signatures import clean_up

          '
        image: kfp-finetune:0.1.0
pipelineInfo:
  name: clean-up
root:
  dag:
    outputs:
      parameters:
        deleted:
          valueFromParameter:
            outputParameterKey: deleted
            producerSubtask: clean-up
    tasks:
      clean-up:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-clean-up
        inputs:
          parameters:
            notify:
              componentInputParameter: notify
            run_id:
              componentInputParameter: run_id
        taskInfo:
          name: clean-up
  inputDefinitions:
    parameters:
      notify:
        defaultValue: ''
        description: Post those outcomes to the webhook in this Secret, which use_notify
          mounts.
        isOptional: true
        parameterType: STRING
      run_id:
        defaultValue: ''
        description: 'What labels this run''s jobs. Empty: the id of the KFP run.'
        isOptional: true
        parameterType: STRING
  outputDefinitions:
    parameters:
      deleted:
        description: The names of the jobs, with spaces between.
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2

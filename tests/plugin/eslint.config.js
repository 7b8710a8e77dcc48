// `make lint-js` passes this file to ESLint, so the paths are relative to the repository.
const js = require('@eslint/js');

const readonly = (...names) => Object.fromEntries(names.map((name) => [name, 'readonly']));
const pageGlobals = readonly(
    ...['Agentguard', 'Ext', 'PVE', 'Proxmox', 'gettext'],
    ...['clearTimeout', 'console', 'document', 'setTimeout', 'window'],
);

module.exports = [
    js.configs.recommended,
    {
        languageOptions: { ecmaVersion: 2022, sourceType: 'script', globals: pageGlobals },
        rules: {
            curly: 'error',
            eqeqeq: 'error',
            'max-len': ['error', { code: 120 }],
            'no-eval': 'error',
            'no-implied-eval': 'error',
            'no-unused-vars': ['error', { argsIgnorePattern: '^_' }],
            'no-var': 'error',
            'prefer-const': 'error',
        },
    },
    {
        files: ['plugin/js/*.js'],
        rules: {
            // The files share their scope with Proxmox's scripts.
            'no-implicit-globals': ['error', { lexicalBindings: true }],
            'no-restricted-properties': ['error', { property: 'innerHTML' }, { property: 'htmlStatus' }],
            strict: ['error', 'never'],
        },
    },
    {
        files: ['plugin/js/*.js'],
        ignores: ['plugin/js/html.js'],
        rules: {
            'no-restricted-syntax': [
                'error',
                {
                    selector: 'Literal[value=/<[a-z]/i], TemplateElement[value.raw=/<[a-z]/i]',
                    message: 'Build markup in html.js.',
                },
                {
                    selector:
                        'CallExpression[callee.property.name=/^(setHtml|mask)$/][arguments.0.type!=CallExpression]',
                    message: 'Encode the text with Agentguard.Html.',
                },
            ],
        },
    },
    {
        files: ['tests/**/*.js'],
        languageOptions: {
            sourceType: 'commonjs',
            globals: readonly('URL', 'URLSearchParams', '__dirname', 'process'),
        },
    },
];
